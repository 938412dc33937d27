"""The prompts of `tidar bench` when none are given, as (category, prompt)."""

PROMPTS = [
    ("chat", "Write a short note to a neighbour, asking them to water my tomatoes while I am away."),
    ("chat", "Why do we have leap years? Explain it to a ten-year-old."),
    ("code", "Write a Python function that returns the three most common words in a text file."),
    ("code", "Write a SQL query that lists the customers who have placed no order this year, and explain it."),
    ("math", "A ferry carries 36 cars a trip and makes 9 trips a day. How many cars does it carry in a week?"),
    ("math", "Paint costs $14 a tin, and a tin covers 8 square metres. What does it cost to paint 60 square metres?"),
]
