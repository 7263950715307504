# A cluster node with eight NVLinked A100-40GB, as used to serve BLOOM-176B in int8.
version: 1
devices:
  - {gpu: a100-40gb, count: 8}
host_memory: 512 GiB
