"""The built-in channels under the real swarms, with a fake model."""

import json
from contextlib import closing

import httpx
import pytest
from support import AUTH, TOKEN, get_contents, import_swarms, run_in_threads

from channels import HttpChannel, SqliteChannel

swarms = import_swarms()
TASK = "Report on the EV battery market."


class FakeModel:
    def __init__(self, response, on_run=lambda: None):
        self.response = response
        self.on_run = on_run
        self.prompts = ""

    def run(self, *args, **kwargs):
        self.prompts += repr((args, kwargs))
        self.on_run()
        return self.response


def make_agent(agent_name, llm=None, **options):
    llm = llm or FakeModel(f"{agent_name} has spoken.")
    return swarms.Agent(
        agent_name=agent_name, llm=llm, print_on=False, **{"max_loops": 1, **options}
    )


@pytest.fixture(params=["file", "spec_url", "built_in_url"])
def open_channel(request):
    if request.param == "file":
        return lambda: SqliteChannel("chat.db", name="ev")
    url = request.getfixturevalue(request.param) + "/channels/ev"
    return lambda: HttpChannel(url, AUTH)


def test_concurrent_workflow_posts_every_result(open_channel):
    with open_channel() as channel:
        agents = [make_agent("Tech"), make_agent("Law")]
        swarms.ConcurrentWorkflow(agents=agents, channel=channel).run(TASK)
        task, *responses = get_contents(channel.messages())
    assert task == TASK
    assert sorted(responses) == ["Law has spoken.", "Tech has spoken."]


def test_agents_share_a_conversation(open_channel):
    model = FakeModel("The report.")
    with open_channel() as first, open_channel() as second:
        make_agent("Researcher", channel=first).run(TASK)
        make_agent("Writer", model, channel=second).run(TASK)
        assert get_contents(first.messages()) == [TASK, "Researcher has spoken.", "The report."]
    assert "Researcher has spoken." in model.prompts


def test_rejected_post_fails_the_run(built_in_url):
    with HttpChannel(built_in_url + "/channels/ev", AUTH) as channel:
        model = FakeModel("Unheard.", on_run=channel.client.headers.clear)
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            make_agent("Writer", model, channel=channel).run(TASK)


def test_saved_config_omits_secrets():
    with HttpChannel(f"http://me:{TOKEN}@127.0.0.1/channels/ev", AUTH) as channel:
        assert TOKEN not in json.dumps(make_agent("A", channel=channel).to_dict(), default=str)


@pytest.mark.parametrize("order", [1, -1])
def test_file_is_shared_with_swarms_channel(order):
    classes = [SqliteChannel, swarms.SqliteChannel][::order]
    first, second = both = [channel_class("chat.db", "ev") for channel_class in classes]

    def post_messages(agent_name):
        for index in range(50):
            both[agent_name % 2].post("A", f"{agent_name}-{index}")
            assert f"{agent_name}-{index}" in get_contents(both[1 - agent_name % 2].messages())

    run_in_threads(4, post_messages)
    assert first.messages() == second.messages()
    assert len(first.messages()) == 200
    assert first.fetch_messages("A", 7) == second.fetch_messages("A", 7)
    assert first.list_conversations("chat.db") == second.list_conversations("chat.db") == ["ev"]
    first.close()
    second.close()


@pytest.mark.parametrize("server", ["spec_url", "built_in_url"])
def test_conversation_is_shared_with_swarms_client(request, server):
    url = request.getfixturevalue(server) + "/channels/q3 review"
    with (
        HttpChannel(url, AUTH) as channel,
        closing(swarms.HttpChannel(url, AUTH)) as swarms_channel,
    ):
        channel.post("A", "é")
        swarms_channel.post("B", {"ok": True})
        assert channel.messages() == swarms_channel.messages()
        assert get_contents(channel.messages()) == ["é", "{'ok': True}"]
        swarms_channel.clear()
        assert channel.messages() == []


def test_agents_use_separate_conversations_in_one_file():
    for ticket in "support-1043", "support-1042":
        agent = make_agent("Support", channel=SqliteChannel("chat.db", name=ticket))
        agent.run(f"Answer {ticket}.")
    assert SqliteChannel.list_conversations("chat.db") == ["support-1043", "support-1042"]
