"""A tool for verl's `tool_agent` loop, and a way of calling it that a small model finds by itself."""

import json
import re
from typing import Any

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.function_tool import function_tool

SUM = re.compile(r"(\d{1,9}) *\+ *(\d{1,9})")


@function_tool
def add(a: int, b: int) -> str:
    """Add two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return str(a + b)


@ToolParser.register("arctic_sums")
class SumParser(ToolParser):
    """Writing `3 + 4` calls the tool."""

    async def extract_tool_calls(
        self, responses_ids: list[int], tools: Any = None
    ) -> tuple[str, list[FunctionCall]]:
        text = self.tokenizer.decode(responses_ids, skip_special_tokens=True)
        sums = [json.dumps({"a": int(a), "b": int(b)}) for a, b in SUM.findall(text)[:1]]
        return text, [FunctionCall(name="add", arguments=arguments) for arguments in sums]
