version: 1
name: every key
x-branch: &branch
  uses: parts.branches:Branch
  engine: torch
  args: {rate: 1e-4, language: no, since: 2024-01-31, at: 10:30, code: 010, strict: true}
stages:
  join: {uses: parts:join, output: data, address: ["join-0:7000", "[::1]:7001"]}
  on:
    <<: *branch
    devices: 0,1
    replicas: 2
  no:
    <<: *branch
    engine: vllm
    devices: [cuda:1, cpu]
    params: {stop: [END], seed: null, 7: 9223372036854775807}
  split: {uses: parts:split, model: ./weights}
edges:
  - {from: split, to: on, only: text}
  - {from: split, to: no, stream: false}
  - {from: no, to: join, receive: {uses: parts:scale, args: {by: 2}}}
  - {from: on, to: join, send: sentences}
limits: {max_requests: 8, max_buffer_mb: 16}
