"""The prompts of `tidar bench` when none are given, as (category, prompt)."""

_BY_CATEGORY = {
    "chat": [
        "Write a short note to a neighbour, asking them to water my tomatoes while I am away.",
        "Why do we have leap years? Explain it to a ten-year-old.",
        "I have rice, two eggs, an onion and twenty minutes. What can I cook, and how?",
        "My bicycle chain slips when I ride uphill. What should I check first?",
        "What is the difference between weather and climate? Give an example of each.",
    ],
    "code": [
        "Write a Python function that returns the three most common words in a text file.",
        "Write a SQL query that lists the customers who have placed no order this year, and explain it.",
        "Write a JavaScript function that groups an array of objects by one of their keys.",
        "This function should return the mean, and fails on an empty list. Fix it and add a docstring.\n\n"
        "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n"
        "    return total / len(values)\n",
        "Write a shell script that copies every .log file older than a week into a folder called archive.",
    ],
    "math": [
        "A ferry carries 36 cars a trip and makes 9 trips a day. How many cars does it carry in a week?",
        "Paint costs $14 a tin, and a tin covers 8 square metres. What does it cost to paint 60 square metres?",
        "A choir has 48 singers. A quarter are tenors, a third are altos, and the rest are sopranos. Six sopranos "
        "leave. How many sopranos remain?",
        "Solve 5x - 7 = 2x + 11, and show each step.",
        "A tank holds 900 litres. One pipe fills it at 25 litres a minute while a leak drains 7 litres a minute. How "
        "long does the empty tank take to fill?",
    ],
    "text": [
        "Summarize this in two sentences: The town library will close for six weeks from 3 March while its roof is "
        "replaced. Books that are due in that time can be kept until it reopens, without a fine. A van with a small "
        "selection will stop at the market square on Tuesdays and Fridays, and the children's reading hour moves to "
        "the school hall.",
        "Turn this into JSON with the keys name, city and job: Ines is a vet in Porto. Tomasz drives a tram in Lodz. "
        "Amara teaches chemistry in Accra.",
        "Rewrite this message so that it is polite: You sent the wrong cable again. I needed it on Monday. Send the "
        "right one now and give me my postage back.",
        "Make a Markdown table of this timetable: the first bus leaves at 6:40 and arrives at 7:25, the second leaves "
        "at 9:10 and arrives at 9:50, and the last leaves at 17:30 and arrives at 18:20.",
        "List the tasks in these minutes, with who does each: We agreed to repaint the clubhouse in May. Priya will "
        "get three quotes. Owen has the keys and will let the painters in. Nobody has booked the summer match yet, so "
        "Lena will ring the other club.",
    ],
    "writing": [
        "Write the opening of a story about a lighthouse keeper who finds a piano on the beach.",
        "Write a poem of eight lines about the first frost of the year.",
        "Write a product description for a folding wooden stool.",
        "Write a dialogue between a baker and a customer who cannot make up their mind.",
        "Describe a railway station at five in the morning, for a travel diary.",
    ],
}
PROMPTS = [(category, prompt) for category, prompts in _BY_CATEGORY.items() for prompt in prompts]
