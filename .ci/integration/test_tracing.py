"""Calls under the real OpenTelemetry and Sentry, neither of which sends anything anywhere."""

import socket

import pytest
import sentry_sdk
import wrapt
from opentelemetry.instrumentation.urllib import URLLibInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sentry_sdk.integrations.stdlib import StdlibIntegration
from sentry_sdk.transport import Transport
from support import AUTH, make_message

from channels import HttpChannel, SqliteChannel, TimeoutException


@pytest.fixture(params=["spec_url", "built_in_url"])
def url(request):
    return request.getfixturevalue(request.param) + "/channels/c"


def make_three_calls(url):
    with HttpChannel(url, AUTH) as channel:
        channel.post("A", "x")
        assert channel.messages() == [make_message("A", "x")]
        channel.clear()


def test_opentelemetry_records_each_request(url):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    URLLibInstrumentor().instrument(tracer_provider=provider)
    try:
        make_three_calls(url)
    finally:
        URLLibInstrumentor().uninstrument()
    spans = exporter.get_finished_spans()
    assert [span.name for span in spans] == ["POST", "GET", "DELETE"]
    assert [span.attributes["http.status_code"] for span in spans] == [201, 200, 204]


def test_post_many_uses_a_tracers_wrapper(monkeypatch):
    def trace_call(method, instance, arguments, options):
        traced.append(arguments)
        return method(*arguments, **options)

    traced = []
    monkeypatch.setattr(
        SqliteChannel, "post", wrapt.FunctionWrapper(SqliteChannel.post, trace_call)
    )
    with SqliteChannel(":memory:") as channel:
        channel.post_many([make_message("A", "x")])
    assert traced == [("A", "x")]


@pytest.fixture
def sentry_spans():
    """Enable Sentry, and yield a function that returns the attributes of each ended span."""
    ended = []

    class Recorder(Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                if item.type == "span":
                    ended.extend(span["attributes"] for span in item.payload.json["items"])

    def get_http_spans():
        sentry_sdk.flush()
        return [span for span in ended if "http.request.method" in span]

    sentry_sdk.init(
        "http://key@sentry.invalid/1",
        transport=Recorder,
        traces_sample_rate=1,
        default_integrations=False,
        integrations=[StdlibIntegration()],
    )
    yield get_http_spans
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


def test_sentry_ends_the_span_of_each_request(url, sentry_spans):
    with sentry_sdk.start_span(name="turn") as turn:
        make_three_calls(url)
        assert sentry_sdk.get_current_span() is turn
    statuses = [span["http.response.status_code"]["value"] for span in sentry_spans()]
    assert statuses == [201, 200, 204]


@pytest.mark.parametrize("size", [1, 30_000_000], ids=["receiving", "sending"])
def test_sentry_ends_the_span_of_a_stalled_request(sentry_spans, size):
    with socket.create_server(("127.0.0.1", 0)) as silent, sentry_sdk.start_span(name="t") as turn:
        with HttpChannel(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.3) as channel:
            with pytest.raises(TimeoutException):
                channel.post("A", "x" * size)
        assert sentry_sdk.get_current_span() is turn
    assert len(sentry_spans()) == 1
