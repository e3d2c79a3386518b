"""Generalised advantage estimation for reinforcement learning: one reverse scan over a rollout."""

from typing import Annotated

import numpy as np

import opgen as og

Rollout = Annotated[og.Float, "time env"]


@og.op
def gae(
    rewards: Rollout,
    values: Rollout,
    done: Annotated[og.Bool, "time env"],
    last_value: Annotated[og.Float, "env"],
    discount: float = 0.99,
    decay: float = 0.95,
) -> tuple[Rollout, Rollout]:
    """The advantages and the returns. `done` marks an episode's last step; `last_value` follows the rollout's."""

    def step(later, now):
        reward, value, done = now
        later_advantage, later_value = later
        future = og.where(done, 0, later_value + decay * later_advantage)
        advantage = reward + discount * future - value
        return (advantage, value), advantage

    _, advantages = og.scan(step, (0.0, last_value), (rewards, values, done), "time", reverse=True)
    return advantages, advantages + values


def main():
    rewards, values = np.ones((6, 1), np.float32), np.zeros((6, 1), np.float32)
    done = np.arange(6).reshape(6, 1) == 2
    _, returns = gae(rewards, values, done, np.zeros(1, np.float32), discount=0.5, decay=1.0)
    print("returns of two episodes of three steps:", returns.ravel())


if __name__ == "__main__":
    main()
