"""Holds a conversation within a memory budget, and prints each reply as it comes.

python conversation.py HuggingFaceTB/SmolLM2-135M-Instruct 200M "Where is Paris?" "And Rome?"
"""

import sys

import sluice


def main(name: str, budget: str, *questions: str) -> None:
    with sluice.load(name, budget=budget) as model:
        chat = model.chat()
        for question in questions:
            print(f"> {question}")
            for text in chat.stream(question, temperature=0, max_tokens=200):
                print(text, end="", flush=True)
            print()


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit("usage: conversation.py MODEL BUDGET QUESTION...")
    try:
        main(*sys.argv[1:])
    except sluice.Error as error:
        sys.exit(str(error))
