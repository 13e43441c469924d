"""A random model writes no sum, so this calls the recipe's calculator after any reply."""

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser

from arctic_plugins.verl import calculator  # noqa: F401


@ToolParser.register("always")
class Always(ToolParser):
    async def extract_tool_calls(self, responses_ids, tools=None):
        return self.tokenizer.decode(responses_ids), [FunctionCall(name="add", arguments='{"a": 40, "b": 2}')]
