"""One rank of a DDP run: trains for some steps, then saves the state and the samples that it saw."""

import itertools
import json
import sys
from pathlib import Path

import loaderd
import torch
import torch.distributed as dist

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
loader = loaderd.Loader(folder / "x.npy", global_batch_size=12, shuffle=True)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
if (folder / "state.json").exists():
    loader.load_state_dict(json.loads((folder / "state.json").read_text()))
seen = []
for batch in itertools.islice(loader.steps(), steps):
    model(batch[0].float()[:, None]).sum().backward()
    seen.append(batch[0][batch.valid].tolist())
alone, _ = dist.new_subgroups(1)
report = {
    "seen": seen,
    "state": loader.state_dict(),
    "steps_alone": len(loaderd.Loader(folder / "x.npy", batch_size=10, group=alone)),
}
(folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(report))
dist.destroy_process_group()
