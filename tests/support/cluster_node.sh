#!/bin/bash
# The first process of a one-node cluster, in namespaces of its own. cluster.py writes the files in
# the current folder. When its input ends, the kernel ends every other process and frees the rest.
set -euo pipefail
here=$PWD

# Hides the machine's own containerd and Docker, and takes what is written to fixed paths.
for folder in /run /var/lib /var/log; do mount -t tmpfs none $folder; done
mount -t sysfs -o ro none /sys
mount -t tmpfs none /sys/fs/cgroup
for controller in "$@"; do
    mkdir "/sys/fs/cgroup/${controller#name=}"
    mount -t cgroup -o "${controller/#name=/none,name=}" none "/sys/fs/cgroup/${controller#name=}"
done

# Only the network's tunables belong to a namespace. The kubelet is shown the values that it would
# otherwise set for the whole machine.
mount --bind -o ro /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,rw /proc/sys/net
for each in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${each#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${each%=*}"
done
mount --make-rshared /

# The bridge is the only link, so nothing has a way out.
hostname node
ip link set lo up
ip link add pods address 02:00:00:00:00:01 type bridge
ip address add "$NODE/24" dev pods
ip link set pods up promisc on
ip route add "$SERVICES" dev pods

start() { "$@" >"$1.log" 2>&1 </dev/null & }
start etcd --data-dir=/run/etcd
start containerd --config=containerd.toml
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address="$NODE" \
    --cert-dir=. --token-auth-file=tokens.csv --service-cluster-ip-range="$SERVICES" \
    --service-account-issuer=test --service-account-key-file=key.pem \
    --service-account-signing-key-file=key.pem
for _ in $(seq 120); do kubectl get namespace default >/dev/null 2>&1 && break || sleep 1; done
alone=(--kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0)
start kube-controller-manager "${alone[@]}" --flex-volume-plugin-dir="$here/volume-plugins"
start kube-scheduler "${alone[@]}"
start kubelet --kubeconfig="$KUBECONFIG" --config=kubelet.json --root-dir="$here/kubelet" \
    --node-ip="$NODE"
start kube-proxy --kubeconfig="$KUBECONFIG" --oom-score-adj=0 --conntrack-max-per-core=0 \
    --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0 \
    --iptables-localhost-nodeports=false
start coredns -conf Corefile
touch started
read -r || true
