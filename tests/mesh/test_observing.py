import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from meshes import eventually, failure, http_get, serving, texts, write_pipeline

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


def test_logs_traces_and_labels(tmp_path):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    collector = ThreadingHTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    env = {
        **os.environ,
        "STAGEMESH_LOG_FORMAT": "json",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    path = write_pipeline(tmp_path, {"a": {}, "b": {"output": "text"}}, ["a b"])
    with (tmp_path / "log").open("w") as log, serving(path, env=env, stderr=log) as (_, client):
        params = {"b": {"do": "log_a_line"}}
        stream = client.generate("", params=params, request_id="my-id", traceparent=TRACEPARENT)
        assert texts(stream) == [TRACEPARENT]
        assert texts(client.generate("", params=params, traceparent="junk")) == [""]
        params = {"b": {"do": "fail", "how": "bug"}}
        failure(client.generate("", params=params, request_id="my-failure"))
        failure(client.generate("", outputs=["my-output"], params={"my-stage": {}}))
        assert "my-" not in http_get(client.describe().http_address, "/metrics")
        eventually(lambda: len(spans) == 9)
    collector.shutdown()

    traced = {span.name: span for span in spans if span.trace_id.hex() == TRACE}
    assert traced["test"].parent_span_id.hex() == PARENT
    assert traced["a"].parent_span_id == traced["b"].parent_span_id == traced["test"].span_id
    assert sorted(span.name for span in spans if "boom" in span.status.message) == ["b", "test"]

    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    [own] = [line for line in lines if line.get("request_id") == "my-id"]
    assert (own["process"], own["trace_id"], own["message"]) == (
        "b",
        TRACE,
        "a line of the stage's own",
    )
    failed = {
        line["process"]: line["message"] for line in lines if line.get("request_id") == "my-failure"
    }
    assert "Traceback" in failed["b"] and "INTERNAL in stage 'b'" in failed["coordinator"]
