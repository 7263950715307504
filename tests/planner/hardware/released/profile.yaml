version: 1
devices:
- {gpu: NVIDIA A100-SXM4-40GB, index: 0, memory: 42949672960, free: 41875931136, reserved: 536870912,
  utilization: 0, capability: '8.0', bandwidth_gb_s: 1400.0, tflops: 250.0, bfloat16: true}
- gpu: NVIDIA A100-SXM4-40GB
  index: 1
  memory: 42949672960
  free: 21474836480
  reserved: 536870912
  processes:
  - {pid: 4242, used: 19327352832, user: alice}
  - {pid: 77, graphics: true}
  utilization: 85
  compute_mode: exclusive
  capability: '8.0'
  bandwidth_gb_s: 1400.0
  tflops: 250.0
  bfloat16: true
- {gpu: Unlisted, index: 2, memory: 17179869184, free: 16106127360, reserved: 536870912,
  utilization: 0, capability: '7.5', bandwidth_gb_s: 300.0, tflops: 60.0, bfloat16: false}
- {gpu: NVIDIA A100-SXM4-40GB MIG 1g.5gb, index: 3, memory: 5368709120, free: 4294967296,
  reserved: 536870912, capability: '8.0', bandwidth_gb_s: 175.0, tflops: 30.0, mig_slice: 1,
  bfloat16: true}
nvlink:
- [0, 1]
host_memory: 214748364800
