"""A channel's methods, given to agent frameworks as tools."""

import asyncio
import json

import pydantic
import pytest
from agents import function_tool
from agents.tool_context import ToolContext
from langchain_core.tools import StructuredTool
from support import AUTH, get_contents, make_message

from channels import HttpChannel, SqliteChannel


def call_with_openai_agents(method, arguments):
    text = json.dumps(arguments)
    context = ToolContext(None, tool_name=method.__name__, tool_call_id="1", tool_arguments=text)
    return asyncio.run(function_tool(method).on_invoke_tool(context, text))


def call_with_langchain(method, arguments):
    return StructuredTool.from_function(method).invoke(arguments)


def call_with_pydantic(method, arguments):
    return pydantic.validate_call(method)(**arguments)


@pytest.fixture(params=["file", "server"])
def channel(request):
    if request.param == "file":
        channel = SqliteChannel("chat.db")
    else:
        channel = HttpChannel(request.getfixturevalue("built_in_url") + "/channels/c", AUTH)
    with channel:
        yield channel


@pytest.mark.parametrize("call", [call_with_openai_agents, call_with_langchain, call_with_pydantic])
def test_methods_work_as_tools(channel, call):
    call(channel.post, make_message("A", "x"))
    assert call(channel.messages, {}) == [make_message("A", "x")]
    assert get_contents(call(channel.fetch_messages, {"agent_name": "A", "limit": 1})) == ["x"]
    message = call(channel.wait, {"agent_name": "A", "after": 0, "timeout": 1})
    assert message == make_message("A", "x")
    call(channel.clear, {})
    assert channel.messages() == []


@pytest.mark.parametrize(
    "name", "post messages post_many fetch_messages wait clear close list_conversations".split()
)
def test_method_has_a_json_schema(channel, name):
    assert pydantic.TypeAdapter(getattr(channel, name)).json_schema()["type"] == "object"
