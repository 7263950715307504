# Two systems' summaries against a reference: the standard metrics and a judge's score, in one table.
# The table has the columns `reference`, `first` and `second`. Needs: pip install rouge-score nltk
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: |
  Rate how well a summary agrees with the reference, from 1 (unrelated or wrong) to 10 (the same facts).

  Reference:
  {reference}
fields:
  score: 1..10
tasks:
  first: {prompt: "\nSummary:\n{first}"}
  second: {prompt: "\nSummary:\n{second}"}
metrics:
  - {reference: reference, prediction: [first, second], use: [rouge, bleu, meteor, bertscore]}
