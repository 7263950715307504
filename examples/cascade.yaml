# A small model labels every dialogue, and a larger one redoes those on which it is unsure.
# For MTS-Dialog's validation.csv, whose `section_header` is the label that people gave.
prompt: |-
  {dialogue}

  What is the main topic? MEDICATIONS is the drugs taken, ALLERGY is allergies, PASTSURGICAL is past surgery, PASTMEDICALHX is past illness, FAM/SOCHX is family or social history, ROS is a list of symptoms, and GENHX is the story of a complaint.
fields:
  topic: [MEDICATIONS, ALLERGY, PASTSURGICAL, PASTMEDICALHX, FAM/SOCHX, ROS, GENHX]
tasks:
  small:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
  large:
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    where: {small_topic_prob: "< 0.8"}
    otherwise: small
metrics:
  - {reference: section_header, prediction: [large_topic, small_topic], use: accuracy, by: section_header}
