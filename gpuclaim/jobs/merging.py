"""Sets a job's options beside its directives, its templates and the site's defaults.

An option is what the job gets, so anything that would replace one is refused. Where there is no
option, a directive holds, and then the site's default.
"""

import os
from collections.abc import Callable, Sequence

from gpuclaim.base import processes
from gpuclaim.base.errors import ConfigError, RequestError
from gpuclaim.config import Config
from gpuclaim.schedulers.client import BatchClient
from gpuclaim.schedulers.directives import Directive, in_effect
from gpuclaim.schedulers.job_spec import KIND_OF_GPU, JobSpec

_TOPICS = ["gpus", "kind", "time", "queue", "memory", "cpus", "nodes", "array", "name", "log"]
_TOPICS += ["after", "requeue"]

Render = Callable[[JobSpec], str]


def merge(
    job: JobSpec, client: BatchClient, site: Config, render: Render, render_built_in: Render
) -> JobSpec:
    """Returns the job as it will run, or raises an error that names the conflict."""
    given = client.read_directives(client.as_directives(job.directives), site)
    job = _without_default_gpu(job, in_effect(given, "gpus"))
    wanted = client.read_directives(render_built_in(job._replace(directives=())), site)
    written = client.read_directives(render(job), site)
    for topic in _TOPICS:
        own = [each for each in wanted if each.topic == topic]
        # A template may have words of its own for an option, and only its author knows them.
        is_reworded = not set(own) <= set(written)
        values = {each.value for each in own} or {getattr(job, topic, None)}
        candidates = in_effect(given if is_reworded else written, topic)
        rivals = [each for each in candidates if each.value not in values]
        if rivals and (option := _option_on(topic, job, own, rivals)):
            raise _conflict(option, rivals[0], job, given)
        if topic == "gpus":
            job = _without_default_gpu(job, rivals)
        if is_reworded and topic in job.asked:
            _refuse_if_ignored(job, topic, client, render)
    merged = [*client.default_directives(site), *written]
    client.check_directives(job, site, wanted, merged)
    return _with_time_and_log(job, merged, written)


def _conflict(
    option: str, rival: Directive, job: JobSpec, given: Sequence[Directive]
) -> RequestError:
    # The script may have the user's directive in other words, as when two --gres are joined.
    meanings = [each._replace(text="") for each in given]
    is_given = rival.text in job.directives or rival._replace(text="") in meanings
    source = "a directive" if is_given else "the template"
    needs_count = rival.topic == "gpus" and option != "gpus"
    return RequestError(
        f"{option}: {source} has `{rival.text}`, which conflicts with it",
        "ask with --gpus instead" if needs_count else "leave one of them out",
    )


def _without_default_gpu(job: JobSpec, others: Sequence[Directive]) -> JobSpec:
    """Lets the default of one GPU give way to directives that ask for GPUs."""
    if not others or _option_on("gpus", job, (), others):
        return job
    count = sum(each.value for each in others if isinstance(each.value, int | float))
    return job._replace(gpus=0, gpus_by_directive=int(count))


def _option_on(
    topic: str, job: JobSpec, own: Sequence[Directive], rivals: Sequence[Directive]
) -> str | None:
    """Returns the option that has decided the topic, if the user has given one."""
    if topic == "kind":
        is_replaced = {each.key for each in own} & {each.key for each in rivals}
        return (
            next((name for name in KIND_OF_GPU if name in job.asked), None) if is_replaced else None
        )
    if topic == "nodes" and job.nodes == 1 and rivals[0].key == "-pe":  # It may be for cores.
        return None
    # All of these go by the number of GPUs, and `requeue` may be an array.
    deciding = {
        "gpus": ("launcher", "workload", *KIND_OF_GPU),
        "array": ("requeue",) if own else (),
    }
    return next((name for name in (topic, *deciding.get(topic, ())) if name in job.asked), None)


def _refuse_if_ignored(job: JobSpec, topic: str, client: BatchClient, render: Render) -> None:
    """Raises ConfigError if another value would give the same directives."""
    others = {
        "gpus": job._replace(gpus=job.gpus + 1),
        "time": job._replace(time=2 * (job.time or 0) + 3600),
        "memory": job._replace(memory=2 * (job.memory or 0) + 1024),
        "queue": job._replace(queue=f"{job.queue}2"),
        "after": job._replace(after=()),
    }

    def directives(variant: JobSpec) -> list[str]:
        return [line for line in render(variant).splitlines() if line.startswith(client.prefix)]

    if topic in others and directives(others[topic]) == directives(job):
        raise ConfigError(
            f"your {client.name}.sh.j2 has no directive for `{topic}`",
            "have it extend the built-in template, or copy that again",
        )


def _with_time_and_log(
    job: JobSpec, merged: Sequence[Directive], written: Sequence[Directive]
) -> JobSpec:
    """Notes the limit and the log that the job has in the end, wherever they came from."""

    def last(directives: Sequence[Directive], topic: str) -> object:
        return next((each.value for each in reversed(directives) if each.topic == topic), None)

    limit, name = last(merged, "time"), str(last(written, "name") or job.name)
    log = str(last(written, "log") or job.log_pattern)
    if log != job.log_pattern:  # Only a directive can have these; in `log` they are plain text.
        log = log.replace("{name}", name).replace("{user}", processes.user_name(os.getuid()))
        log = os.path.expanduser(log)
    return job._replace(
        limit=job.time or (int(limit) if isinstance(limit, int | float) else None),
        output=os.path.join(str(last(written, "chdir") or ""), log),
    )
