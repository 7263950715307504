# A model as judge. Every score is a whole number in range, with its probability-weighted mean beside it.
# For a table of findings, impressions and summaries, change the three column names.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: |
  You are checking a summary of a medical conversation. Read the conversation and the clinician's own note,
  then rate the summary on four criteria.

  Relevance (1 to 5): the summary keeps what matters in the conversation and leaves out what does not.
  5 means that everything important is there with nothing to spare; 1 means that it misses the point.
  Coherence (1 to 5): the sentences follow from one another and make a whole.
  5 means well ordered throughout; 1 means a heap of unrelated statements.
  Consistency (1 to 5): every fact in the summary is supported by the conversation.
  5 means that nothing is invented or changed; 1 means that most of it is unsupported.
  Fluency (1 to 3): grammar, spelling and choice of words.
  3 means easy to read; 2 means some errors; 1 means hard to understand.

  Conversation:
  {Dialogue}

  Clinician's note:
  {Reference Summary}

  Summary to rate:
  {Automatic Summary}
fields:
  Relevance: 1..5
  Coherence: 1..5
  Consistency: 1..5
  Fluency: 1..3
include: [prompt, raw]
