# Four cards for scoring with a 3B model. The A10 stands for any mid-sized card.
version: 1
devices:
  - {gpu: a10, count: 4}
