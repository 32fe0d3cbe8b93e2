"""A program that knows nothing of agent-spend. It only ever runs in the sandbox.

It runs each line of its stdin, `await` included, and answers "done" or the name of an exception.
"""

import ast
import asyncio
import sys

import openai_codex

if __name__ == "__main__":
    names = vars(openai_codex) | {"asyncio": asyncio}
    with asyncio.Runner() as runner:
        for line in sys.stdin:
            try:
                code = compile(line, "<stdin>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if coroutine := eval(code, names):
                    runner.run(coroutine)
            except Exception as error:
                print(repr(error), file=sys.stderr)
                print(type(error).__name__, flush=True)
            else:
                print("done", flush=True)
