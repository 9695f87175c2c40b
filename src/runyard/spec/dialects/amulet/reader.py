"""From an Amulet file's sections to drafts: one for each of `jobs`, and one for the search."""

import re
from pathlib import Path

from runyard.base.places import absolute
from runyard.spec.dialects.amulet.search import Search
from runyard.spec.dialects.amulet.shell_lines import script_of
from runyard.spec.dialects.amulet.sku import parse_sku
from runyard.spec.dialects.amulet.storage import Storage
from runyard.spec.dialects.amulet.variables import Variables
from runyard.spec.dialects.section import Reading, Section, stem_of
from runyard.spec.draft import Draft
from runyard.spec.template import escape, run_field
from runyard.spec.values import Tree
from runyard.spec.yaml_tree import LinedDict

_BETWEEN_NODES = {"MASTER_ADDR": "leader", "MASTER_PORT": "port", "NODE_RANK": "node_rank"}
_MAX_DEFAULT_LENGTH = 10_000


def read(tree: LinedDict, path: Path) -> list[Draft]:
    reading = Reading(path, "amulet")
    top, variables = Section(tree, reading), Variables(reading)
    reading.fill = variables.fill
    defaults = top.section("env_defaults")
    for name in defaults.tree:  # one may use those above it, so each could double the last
        variables.defaults[name] = defaults.text(name) or ""
        if len(variables.defaults[name]) > _MAX_DEFAULT_LENGTH:
            raise defaults.error(name, f"is longer than {_MAX_DEFAULT_LENGTH:,} characters.")
    experiment = _Experiment(top, variables)
    jobs = top.sections("jobs")
    drafts = [experiment.draft(job, f"{stem_of(path)}-{number}") for number, job in enumerate(jobs, start=1)]
    if jobs and ("timestamp" in tree or any("id" in job.tree for job in jobs)) and top.raw("search"):
        reading.notes.append(
            "This is the record of a submission, whose `jobs` are the trials of its `search`."
        )
    elif section := top.section("search"):
        if not (template := section.section("job_template")):
            raise section.error("job_template", "is required.")
        drafts.append(experiment.draft(template, stem_of(path), Search(section, variables)))
    if not drafts:
        raise top.error("jobs", "is empty and there is no `search`, so the file holds no job.")
    if idle := variables.unset_elsewhere(tree):
        reading.notes.append(
            f"These variables are not set, but only keys without effect use them: {', '.join(idle)}."
        )
    return reading.finish(drafts)


class _Experiment:
    """What the jobs of one file share."""

    def __init__(self, top: Section, variables: Variables) -> None:
        self._reading, self._fill_line = top.reading, variables.fill_line
        self._description = top.text("description")
        self._name = top.text("exp_name") or stem_of(top.reading.path)
        top.raw("requires")
        top.no_effect("target", "version", "timestamp", "dry_run")
        auth, environment, code = top.section("auth"), top.section("environment"), top.section("code")
        auth.no_effect(*(key for key in auth.tree if key != "docker"))
        self._image = _image(environment) or _image(auth.section("docker"))
        environment.no_effect("image_setup", "conda_yaml_file", "skip_conda_packages_on_sing")
        self._setup, self._env = self._lines(environment, "setup"), environment.variables("env")
        code.no_effect("remote_dir", "code_upload", "code_zip", "storage_id", "ignore")
        local = code.text("local_dir")
        self._directory, self._code_place = (
            local and absolute(local, top.reading.folder),
            code.place("local_dir"),
        )
        self._storage = Storage(top)

    def draft(self, job: Section, fallback_name: str, search: Search | None = None) -> Draft:
        job.no_effect("priority", "sla_tier", "preemptible", "tags", "identity", "execution_mode", "mpi")
        job.no_effect("id", "results_dir", "type", "azml_int")
        places = {key: job.place(key) for key in ("", "name", "command")} | {"directory": self._code_place}
        parameters = search.parameters if search else {}
        if search:
            name = search.name(job)
            lines = [search.template(text, place, name or "") for text, place in job.written_words("command")]
            data = {"name": name, "sweep": search.sweep()}
            places |= search.places
        else:
            fallback_name, lines, data = job.text("name") or fallback_name, self._lines(job, "command"), {}
        if not "".join(lines).strip():
            raise job.error("command", "is required.")
        submit = job.section("submit_args")
        resources, on_every_node = self._resources(job, submit)
        lines = [*(escape(line, parameters) for line in self._setup), *lines]
        if resources.get("nodes", 1) > 1 and not on_every_node:
            lines.insert(0, '[ "$NODE_RANK" = 0 ] || exit 0')
        env = self._variables(self._env | submit.variables("env"), "\n".join(lines), resources)
        submit.no_effect(*(key for key in submit.tree if key not in submit.asked))
        data |= {
            "description": self._description,
            "command": script_of(lines),
            "directory": self._directory,
            "resources": resources,
            "env": {name: escape(value, parameters) for name, value in env.items()},
            "mounts": self._storage.mounts([*lines, *env.values(), *_texts(parameters)]),
            "image": self._image,
        }
        return self._reading.draft(data, fallback_name, places | {"resources": job.place("sku")})

    def _lines(self, section: Section, key: str) -> list[str]:
        return [self._fill_line(line, place) for line, place in section.written_words(key)]

    def _resources(self, job: Section, submit: Section) -> tuple[Tree, bool]:
        """The resources, and whether the command starts on every node."""
        sku, mpirun = job.parsed("sku", parse_sku), job.section("aml_mpirun")
        resources: Tree = dict(sku.resources) if sku else {}
        if sku and sku.is_choosy:
            self._reading.without_effect[f"the kind of hardware in {job.label('sku')}"] = None
        if (nodes := job.whole("sku_count", 1) or 1) > 1 and resources.setdefault("nodes", nodes) != nodes:
            raise job.error("sku_count", f"is {nodes}, and the sku asks for {resources['nodes']} nodes.")
        mpirun.no_effect("communicator")
        counts = [section.whole("process_count_per_node", -1) for section in (job, mpirun)]
        processes = counts[0] or counts[1] or 0
        if (processes := max(1, resources.get("gpus", 1)) if processes == -1 else processes) > 1:
            resources["processes"] = processes
        if seconds := submit.number("max_run_duration_seconds"):
            resources["time"] = seconds
        return resources, processes > 0

    def _variables(self, written: dict[str, str], script: str, resources: Tree) -> dict[str, str]:
        output = run_field("output")
        folders = {
            "OUTPUT": output,
            "LOGS": output,
            "CODE": run_field("directory"),
            "DATA": self._storage.data_folder,
        }
        if folders["DATA"] is None and re.search(r"\b(?:AMLT|PT)_DATA_DIR\b", script):
            folders["DATA"] = "/mnt/default"
        given = {
            f"{tool}_{use}_DIR": path for tool in ("AMLT", "PT") for use, path in folders.items() if path
        }
        given |= {
            "AMLT_DIRSYNC_DIR": output,
            "AMLT_JOB_NAME": run_field("name"),
            "AMLT_EXPERIMENT_NAME": self._name,
        }
        for name, fact in _BETWEEN_NODES.items():
            if resources.get("nodes", 1) > 1 or name in script:
                given[name] = run_field(fact)
        if "SUDO" in script:
            given["SUDO"] = ""

        def known(match: re.Match[str]) -> str:
            return given.get(match[1] or match[2], match[0])

        return given | {
            name: re.sub(r"\$(?:(\w+)|\{(\w+)\})", known, value) for name, value in written.items()
        }


def _image(section: Section) -> str | None:
    section.no_effect("username")
    image, registry = section.text("image"), section.text("registry")
    return f"{registry}/{image}" if image and registry else image


def _texts(parameters: Tree) -> list[str]:
    lists = (values for values in parameters.values() if isinstance(values, list))
    return [value for values in lists for value in values if isinstance(value, str)]
