# Two models write, a third judges, the metrics score, and the judge is compared with people.
# `python examples/tables.py` makes rated.csv, in which people have scored a published system's `summary`.
# Needs the `metrics` extra.
max_new_tokens: 40
too_long: truncate
tasks:
  first:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    prompt: "{dialogue}\nSummarise this conversation in one sentence."
  second:
    model: google/flan-t5-small
    chat: false
    prompt: "Summarise this conversation:\n{dialogue}"
  judge_first: &judge
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    system: Rate how well a summary agrees with the reference, from 1 (unrelated or wrong) to 5 (the same facts).
    prompt: "Reference: {reference}\nSummary: {first_result}"
    fields: {score: 1..5}
  judge_second:
    <<: *judge
    prompt: "Reference: {reference}\nSummary: {second_result}"
  judge_rated:
    <<: *judge
    prompt: "Reference: {reference}\nSummary: {summary}"
metrics:
  - {reference: reference, prediction: [first_result, second_result], use: [rouge, bleu]}
  - {reference: people, prediction: judge_rated_score_mean, use: [pearson, spearman]}
