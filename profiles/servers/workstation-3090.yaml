# Four consumer cards on PCIe, for replicas of a 4-bit model.
version: 1
devices:
  - {gpu: rtx-3090, count: 4}
host_memory: 128 GiB
