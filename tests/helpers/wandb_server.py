"""A loopback W&B server for the real SDK, `wandb sync`, `wandb sweep` and `wandb agent`.

It stores what the service stores: a run is keyed by entity, project and id; `file_stream` writes
lines at the offset that the client gives, over any that are there; and each summary that the
client sends replaces the previous one.
"""

import gzip
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from threading import Lock
from urllib.parse import unquote

import yaml

DEFAULT_ENTITY = "tester"
SWEEP_ID = "sweep1"
_HISTORY, _SUMMARY, _EVENTS = "wandb-history.jsonl", "wandb-summary.json", "wandb-events.jsonl"


@dataclass
class ServerRun:
    entity: str
    project: str
    name: str
    attributes: dict = field(default_factory=dict)  # the variables of UpsertBucket
    streams: dict = field(default_factory=lambda: defaultdict(dict))  # file name, offset -> line
    files: dict = field(default_factory=dict)
    exit_code: int | None = None

    @property
    def path(self):
        return f"{self.entity}/{self.project}/{self.name}"

    @property
    def config(self):
        return json.loads(self.attributes.get("config", "{}"))

    @property
    def history(self):
        return [json.loads(line) for line in self.get_lines(_HISTORY)]

    @property
    def summary(self):
        return json.loads(self.streams[_SUMMARY].get(0, "{}"))

    def get_lines(self, file_name):
        return [line for _, line in sorted(self.streams[file_name].items())]

    def write_stream(self, request):
        for file_name, chunk in request.get("files", {}).items():
            if file_name == _SUMMARY:
                self.streams[file_name] = {0: chunk["content"][-1]}
            else:
                self.streams[file_name].update(enumerate(chunk["content"], chunk["offset"]))
        if request.get("complete"):
            self.exit_code = request.get("exitcode", 0)

    def describe(self):
        """Return the GraphQL `Run` object."""
        sdk_config = self.config.get("_wandb", {}).get("value", {})
        return {
            "id": self.path,
            "name": self.name,
            "displayName": self.attributes.get("displayName", self.name),
            "sweepName": self.attributes.get("sweep"),
            "project": _describe_project(self.entity, self.project),
            "config": json.dumps(self.config),
            "wandbConfig": json.dumps({"t": sdk_config["t"]} if "t" in sdk_config else {}),
            "tags": self.attributes.get("tags", []),
            "summaryMetrics": json.dumps(self.summary),
            "historyLineCount": len(self.streams[_HISTORY]),
            "eventsLineCount": len(self.streams[_EVENTS]),
            "logLineCount": len(self.streams["output.log"]),
            "historyTail": json.dumps(self.get_lines(_HISTORY)[-1:]),
            "eventsTail": json.dumps(self.get_lines(_EVENTS)[-1:]),
        }


class WandbServer(ThreadingHTTPServer):
    """Holds runs, saved views and one grid sweep.

    Attributes:
        should_prune: Called with each running trial's `ServerRun` at an agent's heartbeat. If it
            returns true, the agent is told to stop the trial, as hyperband does.
    """

    request_queue_size = 256  # the SDK uploads files in parallel

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = Lock()
        self.runs, self.views, self.request_count = {}, [], 0
        self.should_prune = lambda run: False
        self._sweep, self._pending_trials = None, []

    def get_environment(self):
        """Return the variables of a user who is logged in to this server."""
        return {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "k" * 40}

    def execute_graphql(self, query, variables):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        method_name = "_on" + re.sub("[A-Z]", lambda match: f"_{match[0].lower()}", operation)
        if not hasattr(self, method_name):
            return {"errors": [{"message": f"unsupported operation {operation}"}]}
        return {"data": getattr(self, method_name)(variables)}

    def _find_run(self, entity, project, name):
        return self.runs.get(f"{entity or DEFAULT_ENTITY}/{project}/{name}")

    def _on_viewer(self, _):
        names = {"entity": DEFAULT_ENTITY, "username": DEFAULT_ENTITY, "name": DEFAULT_ENTITY}
        return {"viewer": {"id": "user", "flags": "{}", "teams": {"edges": []}} | names}

    _on_get_viewer = _on_get_default_entity = _on_viewer

    def _on_server_features_query(self, _):
        return {"serverInfo": {"features": []}}

    def _on_organization_core_weave_organization_i_d(self, _):
        return {"entity": {"organization": None}}

    def _on_run_resume_status(self, variables):
        run = self._find_run(variables.get("entity"), variables["project"], variables["name"])
        return {"model": {"bucket": run and run.describe()}}

    def _on_upsert_bucket(self, variables):
        entity = variables.get("entity") or DEFAULT_ENTITY
        new_run = ServerRun(entity, variables.get("project"), variables.get("name"))
        run = self.runs.setdefault(variables.get("id") or new_run.path, new_run)
        run.attributes |= {name: value for name, value in variables.items() if value is not None}
        return {"upsertBucket": {"bucket": run.describe(), "inserted": run is new_run}}

    def _on_create_run_files(self, variables):
        run = self._find_run(variables["entity"], variables["project"], variables["run"])
        files = [
            {"name": name, "uploadUrl": f"{self.url}/upload/{run.path}/{name}"}
            for name in variables["files"]
        ]
        return {"createRunFiles": {"runID": run.path, "uploadHeaders": [], "files": files}}

    def _on_create_artifact(self, _):
        # COMMITTED means that the server has this content already, so the client uploads nothing.
        artifact = {"id": "artifact", "state": "COMMITTED", "artifactSequence": {}}
        return {"createArtifact": {"artifact": artifact}}

    def _on_upsert_view2(self, variables):
        self.views.append(variables)
        view = {"id": "view", "name": variables["name"]}
        return {"upsertView": {"view": view, "inserted": True}}

    def _on_upsert_sweep(self, variables):
        entity = variables["entityName"] or DEFAULT_ENTITY
        project = _describe_project(entity, variables["projectName"])
        self._sweep = {"name": SWEEP_ID, "config": variables["config"], "project": project}
        parameters = yaml.safe_load(variables["config"])["parameters"]
        grid = product(*(spec.get("values", []) for spec in parameters.values()))
        self._pending_trials = [
            {name: {"value": value} for name, value in zip(parameters, values, strict=True)}
            for values in grid
        ]
        return {"upsertSweep": {"sweep": self._sweep, "configValidationWarnings": []}}

    def _on_sweep_with_runs(self, _):
        fields = {"id": SWEEP_ID, "state": "RUNNING", "runs": {"edges": []}}
        return {"project": {"sweep": self._sweep and self._sweep | fields}}

    _on_get_sweep = _on_get_sweep_legacy = _on_sweep_with_runs

    def _on_create_agent(self, _):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def _on_heartbeat(self, variables):
        running = [
            run for run in self.runs.values() if run.name in json.loads(variables["runState"])
        ]
        if running:
            commands = [{"type": "stop", "run_id": r.name} for r in running if self.should_prune(r)]
        else:
            commands = [self._create_trial() if self._pending_trials else {"type": "exit"}]
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}

    def _create_trial(self):
        """Create the run before its process starts, as the service does."""
        project, values = self._sweep["project"], self._pending_trials.pop(0)
        run = ServerRun(project["entity"]["name"], project["name"], f"trial{len(self.runs)}")
        run.attributes = {"sweep": SWEEP_ID, "config": json.dumps(values)}
        self.runs[run.path] = run
        program = yaml.safe_load(self._sweep["config"]).get("program", "")
        return {"type": "run", "run_id": run.name, "program": program, "args": values}


def _describe_project(entity, project):
    return {"id": project, "name": project, "entity": {"id": entity, "name": entity}}


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, response = self._read_body(), {}
        with self.server.lock:
            self.server.request_count += 1
            if self.path == "/graphql":
                request = json.loads(body)
                response = self.server.execute_graphql(request["query"], request.get("variables"))
            elif match := re.fullmatch("/files/(.+)/file_stream", self.path):
                self.server.runs[match[1]].write_stream(json.loads(body))
        self._send_json(response)

    def do_PUT(self):
        run_path, name = re.fullmatch("/upload/([^/]+/[^/]+/[^/]+)/(.+)", self.path).groups()
        self.server.runs[run_path].files[unquote(name)] = self._read_body()
        self._send_json({})

    def log_message(self, *_):
        pass

    def _read_body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Transfer-Encoding") == "chunked":
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _send_json(self, response):
        body = json.dumps(response).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
