"""The calibration report and the validation table.

`assessment` computes the statistics, and `verdict` derives the status and the advice from them. `sections` and
`detail_sections` arrange both as the blocks of `blocks`, which `terminal` and `page` render. `schema` defines the JSON.
"""
