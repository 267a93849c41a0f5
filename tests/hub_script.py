"""Loads a model from a mock hub. Ranks 0 and 1 share a cache, and rank 2 has its own, as on another host."""

import os
import sys


def main(folder, timeout, *endpoints):
    host = int(os.environ["RANK"]) // 2
    os.environ |= {"HF_ENDPOINT": endpoints[host], "HF_HOME": f"{folder}/host{host}", "HF_HUB_OFFLINE": "0"}
    os.environ |= {"HF_HUB_CACHE": f"{folder}/host{host}/hub", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
    # The hub's library reads those variables as it is imported.
    from coach.models import Actor, load_tokenizer
    from coach.strategies import DDPStrategy
    from coach.strategies.world import World

    strategy = DDPStrategy()
    Actor.from_pretrained(f"{folder}/model"), load_tokenizer(f"{folder}/model")  # all slow imports happen here
    strategy.world.all_gather(None)
    World.join(float(timeout))
    load_tokenizer("owner/tiny")
    strategy.prepare(Actor.from_pretrained("owner/tiny"))


if __name__ == "__main__":
    main(*sys.argv[1:])
