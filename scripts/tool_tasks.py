"""Asks a running server 20 questions that each need one of four strict tools, and counts what went right.

python scripts/tool_tasks.py http://127.0.0.1:8000/v1
"""

import json
import os
import sys
from typing import Any

import openai

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_TOOLS = {
    "get_temperature": ("Returns the temperature in a city now, in degrees Celsius.", {"city": _TEXT}),
    "count_stock": ("Returns how many of an item are in stock.", {"item": _TEXT}),
    "find_phone": ("Returns the phone number of a person.", {"name": _TEXT}),
    "multiply": ("Returns the product of two integers.", {"a": _NUMBER, "b": _NUMBER}),
}
_TEMPERATURES = {"Oslo": 3, "Cairo": 34, "Lima": 19, "Tokyo": 22, "Perth": 27}
_STOCK = {"hammer": 41, "lamp": 17, "kettle": 86, "ladder": 12, "pillow": 230}
_PHONES = {"Ada": 5550141, "Boris": 5550178, "Chen": 5550112, "Dora": 5550193, "Emil": 5550165}
_FACTORS = [(12, 34), (27, 19), (45, 11), (23, 31), (58, 14)]
# Each has its question, the call that it needs, and that call's result.
_TASKS: list[tuple[str, str, dict[str, Any], int]] = [
    *((f"How warm is it in {city} now?", "get_temperature", {"city": city}, n) for city, n in _TEMPERATURES.items()),
    *((f"How many of the item '{item}' are in stock?", "count_stock", {"item": item}, n) for item, n in _STOCK.items()),
    *((f"What is the phone number of {name}?", "find_phone", {"name": name}, n) for name, n in _PHONES.items()),
    *((f"Use a tool to multiply {a} by {b}.", "multiply", {"a": a, "b": b}, a * b) for a, b in _FACTORS),
]


def _tool(name: str, description: str, properties: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    function = {"name": name, "description": description, "parameters": schema, "strict": True}
    return {"type": "function", "function": function}


def main(base_url: str) -> None:
    client = openai.OpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY", "none"))
    tools = [_tool(name, *details) for name, details in _TOOLS.items()]
    fields: dict[str, Any] = {"model": "any", "tools": tools, "temperature": 0, "reasoning_effort": "none"}
    right_calls = right_answers = 0
    for question, name, arguments, result in _TASKS:
        messages: list[Any] = [{"role": "user", "content": question}]
        message = client.chat.completions.create(messages=messages, max_tokens=100, **fields).choices[0].message
        calls = message.tool_calls or []
        if [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [(name, arguments)]:
            right_calls += 1
            messages += [message, {"role": "tool", "tool_call_id": calls[0].id, "content": str(result)}]
            message = client.chat.completions.create(messages=messages, max_tokens=100, **fields).choices[0].message
            right_answers += str(result) in (message.content or "").replace("-", "")
        print(question, repr(message.content), *(call.function for call in calls), flush=True)
    print(f"Of {len(_TASKS)} tasks, {right_calls} got the right call and {right_answers} the right answer.")


if __name__ == "__main__":
    main(sys.argv[1])
