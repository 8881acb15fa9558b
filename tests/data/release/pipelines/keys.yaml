# Every key that a pipeline could have in the release.
version: 1
name: keys
x-note: keys that start with x- are the writer's own
stages:
  first:
    uses: chat
    model: some/model
    engine: torch
    plugin: {uses: "elsewhere:Plugin", args: {layer: 1}}
    devices: cpu
    replicas: 2
    args: {max_batch_size: 2}
    params: {temperature: 0.5}
    output: text
    address: ["first-0:7000", "first-1:7000"]
  second: {uses: piper, output: audio}
edges:
  - from: first
    to: second
    only: [text]
    send: {uses: sentences, args: {}}
    receive: {uses: sentences, args: {}}
    stream: false
limits: {max_requests: 1, max_buffer_mb: 2, stall_timeout: 3, max_request_mb: 4}
