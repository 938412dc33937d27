"""Random schemas, each with awkward values that fit it."""

import string

STRINGS = [
    *["", " ", "a", " a b ", "\n", "a\n", "\n\tb\r\n", "é海🙂", "\x7f\x01", "a/b", "{name}", "{{ a }}"],
    *['"', "'", "it's \"so\"", "\\", "C:\\new\\u00e9", "}", '"}]', "), b(", ", x=1", "a:b,c", "&amp;", "]]>"],
    *["12", "1.50", "true", "None", "null", "[1]", '{"a": 1}'],
    *["</think>", "<think>", "</parameter>", "a</parameter>\n<b>", "\n</parameter>\n</parameters>", "</arg_value>"],
    *["</tool_call>", "\n</tool_call>\n", "</function>", "</arg>", "</param>"],
]  # fmt: skip
KEYS = ["a", "ab", "file_path", "name", "arguments", "type", "items", "é", "x-y", "b.c", "my key", "true", "1"]
DEFINITIONS = {
    "Unit": {"type": "string", "enum": ["none", "C", "north"]},
    "Tree": {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}}},
}


class RandomCalls:
    """`is_spelled(text, may_be_other)` tells whether a syntax can spell a string without ambiguity."""

    def __init__(self, draw, marks, is_spelled):
        self._draw, self._pieces, self._is_spelled = draw, [*STRINGS, *marks], is_spelled

    def _string(self, may_be_other=False):
        while True:
            text = "".join(self._draw.choices(self._pieces, k=self._draw.choice([1, 1, 3])))
            if self._is_spelled(text, may_be_other):
                return text

    def _scalar(self):
        draw = self._draw
        words = [self._string(may_be_other=True) for _ in range(3)]
        return draw.choice(
            [
                ({"type": "string"}, self._string()),
                ({"type": "string", "description": "A text."}, self._string()),
                ({"type": "integer"}, draw.choice([0, -7, 10**20])),
                ({"type": "integer", "minimum": 1, "maximum": 500}, draw.randint(1, 500)),
                ({"type": "number"}, draw.choice([3, -0.5, 1e-07, 2.5e30])),
                ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, draw.choice([1, 0.25, 2e-05])),
                ({"type": "boolean"}, draw.random() < 0.5),
                ({"enum": [*words, 4, None]}, draw.choice([*words, 4, None])),
                ({"const": {"k": [1, "b"]}}, {"k": [1, "b"]}),
                ({"type": ["string", "null"]}, draw.choice([words[0], None])),
                ({"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]}, draw.choice(["none", "north", None])),
                ({"allOf": [{"$ref": "#/$defs/Unit"}], "title": "Unit"}, "C"),
                ({"$ref": "#/$defs/Tree"}, {"kids": [{}, {"kids": []}]}),
                ({}, draw.choice([words[0], 1.5, False, None, [words[1], {"k": None}]])),
            ]
        )

    def _value(self, depth):
        kind = self._draw.choice(["scalar"] * 4 + ["list", "tuple", "object"]) if depth else "scalar"
        if kind == "scalar":
            return self._scalar()
        if kind == "object":
            return self._object(depth - 1)
        (first, one), (second, other) = self._value(depth - 1), self._value(depth - 1)
        if kind == "tuple":
            return {"type": "array", "prefixItems": [first, second], "minItems": 2, "maxItems": 2}, [one, other]
        return {"type": "array", "items": {"anyOf": [first, second]}}, [one, other, one][: self._draw.randrange(4)]

    def _object(self, depth):
        """The value has its members in another order than the schema, lacks some, and may have others."""
        draw = self._draw
        members = {key: self._value(depth) for key in draw.sample(KEYS, draw.randrange(6))}
        given = draw.sample(list(members), draw.randint(len(members) // 2, len(members)))
        schema = {"type": "object", "properties": {key: schema for key, (schema, _) in members.items()}}
        schema["required"] = draw.sample(given, draw.randint(0, len(given)))
        values = [(key, members[key][1]) for key in given]
        if (other := draw.choice([False, True, "typed"])) is False:
            return schema | {"additionalProperties": False}, dict(values)
        other_schema, value = self._value(0) if other == "typed" else (True, draw.choice([self._string(True), 5]))
        values.insert(draw.randint(0, len(values)), ("a" + "".join(draw.choices(string.ascii_letters, k=2)), value))
        return schema | {"additionalProperties": other_schema}, dict(values)

    def tool(self):
        """Returns a tool's parameters, and arguments that fit."""
        schema, arguments = self._object(2)
        return schema | {"$defs": DEFINITIONS}, arguments
