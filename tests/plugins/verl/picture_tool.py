"""A tool that answers any reply with a picture."""

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse

from tests.support.tiny_vlms import picture


@function_tool
def look() -> ToolResponse:
    """Look again."""
    return ToolResponse(image=[picture(9, 112, 56)], text="See?")


@ToolParser.register("always_looks")
class AlwaysLooks(ToolParser):
    async def extract_tool_calls(self, responses_ids, tools=None):
        return "Looking.", [FunctionCall(name="look", arguments="{}")]
