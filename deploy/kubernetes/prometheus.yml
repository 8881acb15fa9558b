# The job to add to a Prometheus in the mesh's namespace, which has the mesh's Secret mounted.
scrape_configs:
  - job_name: stagemesh
    scrape_interval: 15s
    honor_labels: true
    authorization:
      credentials_file: /run/stagemesh/STAGEMESH_TOKEN
    kubernetes_sd_configs:
      - role: pod
        # Any pod that is found is sent the token, so other namespaces are left out.
        namespaces: {own_namespace: true}
        selectors:
          - {role: pod, label: app.kubernetes.io/name=stagemesh}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      - {regex: __meta_kubernetes_pod_annotation_stagemesh_(pipeline|stage), action: labelmap}
      # The autoscaler's adapter finds a pod's metrics by these two.
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
