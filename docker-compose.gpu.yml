# `stagemesh deploy` overwrites this file.
services:
  listen:
    shm_size: "8gb"
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            device_ids: ['${LISTEN_GPU:-0}']
            capabilities: [gpu]
  think:
    shm_size: "8gb"
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            device_ids: ['${THINK_GPU:-0}']
            capabilities: [gpu]
    depends_on:
      listen: {condition: service_healthy}
