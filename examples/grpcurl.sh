#!/usr/bin/env bash
# Calls the pipeline in tones.yaml through reflection, with no .proto file at hand.
# usage: grpcurl.sh [ADDRESS]
set -euo pipefail
address=${1:-127.0.0.1:50051}
call() { grpcurl -plaintext -expand-headers -H 'authorization: Bearer ${STAGEMESH_TOKEN}' "$@"; }
export STAGEMESH_TOKEN=${STAGEMESH_TOKEN:-unset}

# What is served, and whether every stage is ready.
call "$address" list
call "$address" describe stagemesh.v1.GenerateRequest
call "$address" grpc.health.v1.Health/Check
call "$address" stagemesh.v1.MeshService/Describe

# Text, a word at a time.
call -d '{"inputs": [{"text": "hello mesh"}], "outputs": ["text"]}' \
    "$address" stagemesh.v1.MeshService/Generate

# A parameter, and a small tensor. JSON has bytes as base64.
call -d '{"inputs": [{"text": "hello mesh"}], "outputs": ["embed"],
          "params": {"embed": {"fields": {"width": {"int_value": 3}}}}}' \
    "$address" stagemesh.v1.MeshService/Generate

# A conversation of two turns.
call -d '{"inputs": [{"text": "first", "segment_end": true}], "outputs": ["text"]}
         {"inputs": [{"text": "second", "segment_end": true}]}' \
    "$address" stagemesh.v1.MeshService/Converse

call -d '{"request_id": "not-running"}' -emit-defaults "$address" stagemesh.v1.MeshService/Cancel
