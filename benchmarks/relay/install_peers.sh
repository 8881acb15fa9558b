#!/usr/bin/env bash
# Gives each peer a virtual environment of its own, since their requirements conflict.
# usage: install_peers.sh [triton] [ray] [sglang]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
uv=$checkout/.venv/bin/uv
folder=${PEERS:-$HOME/.cache/stagemesh/peers}

add() { "$uv" pip install --quiet --python "$folder/$peer/bin/python" "$@"; }

for peer in ${@:-triton ray sglang}; do
    "$uv" venv --quiet --allow-existing --python "$checkout/.venv/bin/python" "$folder/$peer"
    case $peer in
    triton) add nvidia-pytriton==0.7.0 'numpy<2' 'tritonclient[grpc]' uvloop ;;
    ray) add 'ray[serve]==2.61.*' numpy uvloop ;;
    sglang)
        # Their full requirements are GPU kernels, which a relay never calls.
        add --no-deps sglang-omni==0.1.9 sglang==0.5.22
        add -c "$checkout/constraints.txt" torch torchvision transformers pyzmq msgpack msgspec \
            pydantic pybase64 xxhash orjson psutil fastapi aiohttp requests setproctitle ipython uvloop
        ;;
    *) echo "unknown peer: $peer" >&2 && exit 2 ;;
    esac
    echo "$peer: $folder/$peer"
done
