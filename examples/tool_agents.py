"""Groups of episodes that share a seed, as GRPO needs, against a tool server on loopback.

One call of the tool never returns, and one reply crashes its env. Each costs only its own episode.
"""

import asyncio
import functools
import random
import statistics

import vecrt

GROUPS, GROUP_SIZE = 4, 8
MISHAPS = {(1, 3): "hang", (2, 5): "garble"}  # By seed and member: a first command that goes wrong.


async def serve_tool(reader, writer):
    """Answers `compare GUESS SECRET` with higher, lower or right."""
    verb, *numbers = (await reader.readline()).decode().split()
    if verb == "hang":
        await reader.read()  # Until the env gives up.
    elif verb == "garble":
        writer.write(b"\xff\n")
    else:
        guess, secret = map(int, numbers)
        await asyncio.sleep(0.02)
        writer.write(b"right\n" if guess == secret else b"higher\n" if guess < secret else b"lower\n")
    writer.close()


class Guessing:
    """Find a number below 32 in six turns. It has no spaces: it observes chat messages, and takes text."""

    def __init__(self, port):
        self.port = port

    async def reset(self, seed=None):
        self.secret = random.Random(seed).randrange(32)
        self.chat = [{"role": "user", "content": "Guess my number, from 0 to 31."}]
        return self.chat, {}

    async def step(self, command):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            writer.write(f"{command} {self.secret}\n".encode())
            answer = (await reader.readline()).decode().strip()
        finally:
            writer.close()
        self.chat += [{"role": "assistant", "content": command}, {"role": "tool", "content": answer}]
        is_right = answer == "right"
        return self.chat, float(is_right), is_right, len(self.chat) > 12, {}


async def model(chat, rng):
    """Stands in for a language model: it guesses at random among the numbers that are left."""
    low, high = 0, 31
    for said, heard in zip(chat[1::2], chat[2::2]):
        guess = int(said["content"].split()[1])
        if heard["content"] == "higher":
            low = guess + 1
        else:
            high = guess - 1
    await asyncio.sleep(0.01)
    return f"compare {rng.randint(low, high)}"


async def play(pool, seed, member):
    """Return the episode's reward."""
    rng = random.Random(f"{seed} {member}")
    async with pool.env() as env:
        chat, _ = await env.reset(seed=seed)
        while True:
            command = MISHAPS.get((seed, member)) or await model(chat, rng)
            chat, reward, terminated, truncated, _ = await env.step(command)
            if terminated or truncated:
                return reward


async def play_group(pool, seed):
    episodes = [play(pool, seed, member) for member in range(GROUP_SIZE)]
    results = await asyncio.gather(*episodes, return_exceptions=True)
    rewards = [result for result in results if not isinstance(result, Exception)]
    errors = [type(result).__name__ for result in results if isinstance(result, Exception)]
    return (
        f"seed {seed}: {len(rewards)} episodes, mean reward {statistics.mean(rewards):.2f}, failed: {errors}"
    )


async def main():
    async with await asyncio.start_server(serve_tool, "127.0.0.1", 0) as server:
        make_env = functools.partial(Guessing, server.sockets[0].getsockname()[1])
        async with vecrt.AsyncPool([make_env] * 16, step_timeout=2) as pool:
            for line in await asyncio.gather(*[play_group(pool, seed) for seed in range(GROUPS)]):
                print(line)


if __name__ == "__main__":
    asyncio.run(main())
