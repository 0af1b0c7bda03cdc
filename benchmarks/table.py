"""One table of many races, worst first, from the rows that the runner gives."""

from dask.utils import parse_bytes

from benchmarks.race import is_floor

ACCURACY = 1e-6
PEERS = (
    "scikit-learn",
    "IncrementalPCA",
    "oneDAL",
    "dask-ml",
    "xeofs",
    "scanpy",
    "statsmodels",
    "faiss",
    "CDO",
)
HEADINGS = (
    "race",
    "seconds",
    "error",
    "MB / budget",
    "fastest peer",
    "its seconds",
    "ours / peer",
    "peer to 1e-6",
    "ours / accurate peer",
    "floor seconds",
    "ours / floor",
)


def _seconds(row):
    return row["seconds"]


def _memory(ours, budget):
    text = f"{ours['growth'] / 1e6:,.0f}"
    if budget is None:
        return text
    return f"{text} / {parse_bytes(budget) / 1e6:,.0f}" + " OVER" * (ours["growth"] > parse_bytes(budget))


def _line(race, ours, others):
    """The key to sort by, and the cells."""
    if "failure" in ours:
        return (0, 0), {"race": race.name, "seconds": "failed"}
    seconds, key = ours["seconds"], (3, 0)
    cells = {
        "race": race.name,
        "seconds": f"{seconds:.3g}",
        "error": "" if ours["error"] is None else f"{ours['error']:.0e}",
        "MB / budget": _memory(ours, race.job(None, None).options["memory"]),
    }
    if floors := [row for row in others if is_floor(row["contender"]) and "seconds" in row]:
        floor = max(map(_seconds, floors))
        cells |= {"floor seconds": f"{floor:.3g}", "ours / floor": f"{seconds / floor:.1f}"}
        key = (2, -seconds / floor)
    peers = [row for row in others if row["contender"].startswith(PEERS)]
    if finished := [row for row in peers if "seconds" in row]:
        peer = min(finished, key=_seconds)
        accurate = [row for row in finished if row["error"] is not None and row["error"] <= ACCURACY]
        cells |= {
            "fastest peer": peer["contender"],
            "its seconds": f"{peer['seconds']:.3g}",
            "ours / peer": f"{seconds / peer['seconds']:.2f}",
        }
        if peer["error"] is not None:
            cells["peer to 1e-6"] = "yes" if peer in accurate else f"no, {peer['error']:.1e}"
        if accurate:
            cells["ours / accurate peer"] = f"{seconds / min(map(_seconds, accurate)):.2f}"
        key = (1, -seconds / peer["seconds"])
    elif peers:
        cells["fastest peer"] = "none finished"
    return key, cells


def lines(races, rows):
    """A list of cells for each race in which streampca ran. A later row replaces an earlier one.

    Failures come first, then the races with a peer by the ratio to it, then the rest by that to the floor.
    """
    latest, found = {}, []
    for row in rows:
        latest.setdefault(row["race"], {})[row["contender"]] = row
    for race in races:
        results = latest.get(race.name, {})
        if ours := results.get(next(iter(race.contenders))):
            # A row from another size of the data says nothing about this one.
            others = [row for row in results.values() if row["data"] == ours["data"]]
            found.append(_line(race, ours, others))
    found.sort(key=lambda line: line[0])
    return [[cells.get(heading, "") for heading in HEADINGS] for _, cells in found]


def markdown(cells):
    rule = ["---" if heading in ("race", "fastest peer") else "--:" for heading in HEADINGS]
    return "\n".join(f"| {' | '.join(line)} |" for line in (HEADINGS, rule, *cells))
