# Cards that --hardware knows by name, and the speeds that the planner ranks layouts with.
#
# The figures are second-hand, not from data sheets. `sources` names GitHub repositories and their
# files; "nvidia-smi" is that program's output as quoted in public, and "tables" is specification
# tables in public repositories. `unconfirmed` lists the figures that no source was seen for,
# and a card with no `sources` is as recalled from its maker's specifications.
#
# match:    a regular expression for the name that NVML reports
# tflops:   dense 16-bit tensor rate, with float32 accumulation
# desktop:  a GeForce card, whose host is taken to be a desktop with quick cores
# nvlink:   built in; cards that only take an optional bridge count as PCIe
version: 1
cards:
  t4:
    match: '\bT4\b'
    memory_mib: 15360
    bandwidth_gb_s: 300
    tflops: 65
    capability: 7.5
    sources: [nvidia-smi, 'winston-zhang-orz/gpu-specs:specs.md']
    unconfirmed: [nvlink]
  v100-sxm2-16gb:
    match: 'V100.*16GB'
    aliases: [v100-16gb, v100]
    memory_mib: 16384
    bandwidth_gb_s: 900
    tflops: 125
    capability: 7.0
    nvlink: true
    sources: ['winston-zhang-orz/gpu-specs:specs.md']
    unconfirmed: [memory_mib]
  v100-sxm2-32gb:
    match: 'V100.*32GB'
    aliases: [v100-32gb]
    memory_mib: 32768
    bandwidth_gb_s: 900
    tflops: 125
    capability: 7.0
    nvlink: true
    sources: [nvidia-smi, 'winston-zhang-orz/gpu-specs:specs.md']
  rtx-3090:
    match: 'RTX 3090'
    desktop: true
    aliases: [3090]
    memory_mib: 24576
    bandwidth_gb_s: 936
    tflops: 71
    capability: 8.6
    sources: [nvidia-smi, 'xiaozheyao/triteia:triteia/python/configs/gpus/specs.py', tables]
    unconfirmed: [nvlink]
  rtx-4060-ti-16gb:
    match: 'RTX 4060 Ti'
    desktop: true
    aliases: [rtx-4060-ti]
    memory_mib: 16380
    bandwidth_gb_s: 288
    tflops: 44
    capability: 8.9
    sources: ['VladislavDuma/gpu_specs:README.md']
    unconfirmed: [tflops, capability, nvlink]
  rtx-4090:
    match: 'RTX 4090(?! Laptop)'
    desktop: true
    aliases: [4090]
    memory_mib: 24564
    bandwidth_gb_s: 1008
    tflops: 165.2
    capability: 8.9
    sources: ['VladislavDuma/gpu_specs:README.md', 'winston-zhang-orz/gpu-specs:specs.md', tables]
  rtx-5090:
    match: 'RTX 5090(?! Laptop)'
    desktop: true
    aliases: [5090]
    memory_mib: 32607
    bandwidth_gb_s: 1792
    tflops: 209.5
    capability: 12.0
    sources: [nvidia-smi, 'VladislavDuma/gpu_specs:README.md', tables]
    unconfirmed: [nvlink]
  a10:
    match: '\bA10\b'
    memory_mib: 23028
    bandwidth_gb_s: 600
    tflops: 125
    capability: 8.6
    sources: ['VladislavDuma/gpu_specs:README.md', 'winston-zhang-orz/gpu-specs:specs.md']
  a40:
    match: '\bA40\b'
    memory_mib: 46068
    bandwidth_gb_s: 696
    tflops: 149.7
    capability: 8.6
    sources: [nvidia-smi, 'astroC86/gpu-datasheet:README.md']
    unconfirmed: [capability, nvlink]
  rtx-a6000:
    match: 'RTX A6000'
    aliases: [a6000]
    memory_mib: 49140
    bandwidth_gb_s: 768
    tflops: 154.8
    capability: 8.6
    sources: [nvidia-smi, tables]
    unconfirmed: [nvlink]
  rtx-6000-ada:
    match: 'RTX 6000 Ada'
    memory_mib: 49140
    bandwidth_gb_s: 960
    tflops: 364
    capability: 8.9
    sources: ['VladislavDuma/gpu_specs:README.md']
    unconfirmed: [capability, nvlink]
  l4:
    match: '\bL4\b'
    memory_mib: 23034
    bandwidth_gb_s: 300
    tflops: 121
    capability: 8.9
    sources: ['VladislavDuma/gpu_specs:README.md', 'winston-zhang-orz/gpu-specs:specs.md']
  l40s:
    match: '\bL40S\b'
    memory_mib: 46068
    bandwidth_gb_s: 864
    tflops: 362
    capability: 8.9
    sources: ['VladislavDuma/gpu_specs:README.md', 'winston-zhang-orz/gpu-specs:specs.md']
  a100-sxm4-40gb:
    match: 'A100.*40GB'
    aliases: [a100-40gb, a100]
    memory_mib: 40960
    bandwidth_gb_s: 1555
    tflops: 312
    capability: 8.0
    nvlink: true
    sources: [nvidia-smi, 'winston-zhang-orz/gpu-specs:specs.md']
  a100-pcie-80gb:
    match: 'A100.*(PCIE.80GB|80GB.PCIE)'
    memory_mib: 81920
    bandwidth_gb_s: 1935
    tflops: 312
    capability: 8.0
    sources: [nvidia-smi, 'winston-zhang-orz/gpu-specs:specs.md']
    unconfirmed: [nvlink]
  a100-sxm4-80gb:
    match: 'A100-SXM4-80GB'
    aliases: [a100-80gb]
    memory_mib: 81920
    bandwidth_gb_s: 2039
    tflops: 312
    capability: 8.0
    nvlink: true
    sources: [nvidia-smi, 'winston-zhang-orz/gpu-specs:specs.md']
  h100-pcie:
    match: 'H100 PCIe'
    memory_mib: 81559
    bandwidth_gb_s: 2000
    tflops: 756
    capability: 9.0
    sources: ['VladislavDuma/gpu_specs:README.md', 'winston-zhang-orz/gpu-specs:specs.md']
    unconfirmed: [nvlink]
  h100-sxm:
    match: 'H100.*(HBM3|SXM)'
    aliases: [h100, h100-80gb]
    memory_mib: 81559
    bandwidth_gb_s: 3350
    tflops: 989
    capability: 9.0
    nvlink: true
    sources: [nvidia-smi, 'citsjtu2020/LLM-Prof:hardware_spec.md', 'winston-zhang-orz/gpu-specs:specs.md']
  h200:
    match: '\bH200\b'
    memory_mib: 143771
    bandwidth_gb_s: 4800
    tflops: 989
    capability: 9.0
    nvlink: true
    sources: [nvidia-smi, 'citsjtu2020/LLM-Prof:hardware_spec.md']
    unconfirmed: [capability]
  b200:
    match: '\bB200\b'
    memory_mib: 183359
    bandwidth_gb_s: 8000
    tflops: 2250
    capability: 10.0
    nvlink: true
    sources: [nvidia-smi, 'citsjtu2020/LLM-Prof:hardware_spec.md']
  rtx-2080-ti:
    match: 'RTX 2080 Ti'
    desktop: true
    aliases: [2080ti]
    memory_mib: 11264
    bandwidth_gb_s: 616
    tflops: 53.8
    capability: 7.5
  titan-rtx:
    match: 'TITAN RTX'
    desktop: true
    memory_mib: 24576
    bandwidth_gb_s: 672
    tflops: 130
    capability: 7.5
  quadro-rtx-6000:
    match: 'Quadro RTX 6000'
    memory_mib: 24576
    bandwidth_gb_s: 672
    tflops: 130
    capability: 7.5
  quadro-rtx-8000:
    match: 'Quadro RTX 8000'
    aliases: [rtx-8000]
    memory_mib: 49152
    bandwidth_gb_s: 672
    tflops: 130
    capability: 7.5
  rtx-3060-12gb:
    match: 'RTX 3060(?! Ti| Laptop)'
    desktop: true
    aliases: [rtx-3060, 3060]
    memory_mib: 12288
    bandwidth_gb_s: 360
    tflops: 25.5
    capability: 8.6
  rtx-3080:
    match: 'RTX 3080(?! Ti| Laptop)'
    desktop: true
    aliases: [3080]
    memory_mib: 10240
    bandwidth_gb_s: 760
    tflops: 59.5
    capability: 8.6
  rtx-3080-ti:
    match: 'RTX 3080 Ti(?! Laptop)'
    desktop: true
    aliases: [3080ti]
    memory_mib: 12288
    bandwidth_gb_s: 912
    tflops: 68.2
    capability: 8.6
  rtx-4070:
    match: 'RTX 4070(?! Ti| Laptop)'
    desktop: true
    aliases: [4070]
    memory_mib: 12282
    bandwidth_gb_s: 504
    tflops: 58.3
    capability: 8.9
  rtx-4080:
    match: 'RTX 4080(?! Laptop)'
    desktop: true
    aliases: [4080]
    memory_mib: 16376
    bandwidth_gb_s: 717
    tflops: 97.5
    capability: 8.9
  rtx-5060-ti-16gb:
    match: 'RTX 5060 Ti'
    desktop: true
    aliases: [rtx-5060-ti, 5060ti]
    memory_mib: 16311
    bandwidth_gb_s: 448
    tflops: 47.4
    capability: 12.0
  rtx-5070-ti:
    match: 'RTX 5070 Ti(?! Laptop)'
    desktop: true
    aliases: [5070ti]
    memory_mib: 16303
    bandwidth_gb_s: 896
    tflops: 87.9
    capability: 12.0
  rtx-5080:
    match: 'RTX 5080(?! Laptop)'
    desktop: true
    aliases: [5080]
    memory_mib: 16303
    bandwidth_gb_s: 960
    tflops: 112.6
    capability: 12.0
  rtx-a4000:
    match: 'RTX A4000(?! Laptop)'
    aliases: [a4000]
    memory_mib: 16376
    bandwidth_gb_s: 448
    tflops: 76.7
    capability: 8.6
  rtx-a5000:
    match: 'RTX A5000(?! Laptop)'
    aliases: [a5000]
    memory_mib: 24564
    bandwidth_gb_s: 768
    tflops: 111.1
    capability: 8.6
  rtx-5000-ada:
    match: 'RTX 5000 Ada Generation$'
    memory_mib: 32760
    bandwidth_gb_s: 576
    tflops: 261
    capability: 8.9
  rtx-pro-6000:
    match: 'RTX PRO 6000'
    aliases: [pro-6000, rtx-pro-6000-blackwell]
    memory_mib: 97887
    bandwidth_gb_s: 1792
    tflops: 503.8
    capability: 12.0
  a10g:
    match: '\bA10G\b'
    memory_mib: 23028
    bandwidth_gb_s: 600
    tflops: 70
    capability: 8.6
  a30:
    match: '\bA30\b'
    memory_mib: 24576
    bandwidth_gb_s: 933
    tflops: 165
    capability: 8.0
  l40:
    match: '\bL40\b'
    memory_mib: 46068
    bandwidth_gb_s: 864
    tflops: 181
    capability: 8.9
  l20:
    match: '\bL20\b'
    memory_mib: 46068
    bandwidth_gb_s: 864
    tflops: 119.5
    capability: 8.9
  h100-nvl:
    match: 'H100 NVL'
    memory_mib: 95830
    bandwidth_gb_s: 3900
    tflops: 835
    capability: 9.0
  h20:
    match: '\bH20\b'
    memory_mib: 97871
    bandwidth_gb_s: 4000
    tflops: 148
    capability: 9.0
    nvlink: true
  gh200:
    match: '\bGH200\b'
    memory_mib: 97871
    bandwidth_gb_s: 4000
    tflops: 989
    capability: 9.0
  gb10:
    match: '\bGB10\b'
    aliases: [dgx-spark]
    memory_mib: 122570
    bandwidth_gb_s: 273
    tflops: 100
    capability: 12.1
