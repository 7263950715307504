# Cards 3 to 7 of a shared server, 47.51 GiB free on each, but for a neighbour on card 4.
version: 1
devices:
  - {gpu: rtx-a6000, index: 3}
  - {gpu: rtx-a6000, processes: [{pid: 1068220, user: alice, command: python train.py, used: 22.22 GiB}]}
  - {gpu: rtx-a6000, count: 3}
host_memory: 256 GiB
