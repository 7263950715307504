# Two cards that each hold a 3B judge. The T4 stands for any small card without bfloat16.
version: 1
devices:
  - {gpu: t4, count: 2}
