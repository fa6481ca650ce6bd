"""The three turns of `benchmarks.recovery` as DBOS workflows. It runs in its own environment."""

import json
import sys
import threading
import time

from dbos import DBOS, SetEnqueueOptions

role, url, *questions = sys.argv[1:]


def tell(event):
    # One write, since workflows run on threads.
    print(json.dumps([event, time.time()]) + "\n", end="", flush=True)


@DBOS.step()
def ask_model(text):
    tell("model")
    return "cancel_order" if text == questions[0] else "Done"


@DBOS.step()
def cancel_order():
    tell("tool")
    if role == "first":
        threading.Event().wait()
    return "Cancelled"


@DBOS.workflow()
def turn(number, question):
    if ask_model(question) == "cancel_order":
        ask_model(cancel_order())
    tell(f"answered {number}")


tell("opening")
DBOS(
    config={
        "name": "recovery",
        "system_database_url": url,
        # It recovers only the workflows of the same executor and version.
        "executor_id": "one",
        "application_version": "1",
        "enable_otlp": False,
        "log_level": "ERROR",
    }
)
DBOS.launch()
# A partition runs one workflow at a time, as a session does its turns.
queue = DBOS.register_queue("turns", partition_concurrency=1)
if role == "first":
    for number, question in enumerate(questions, 1):
        with SetEnqueueOptions(queue_partition_key="orders"):
            queue.enqueue(turn, number, question)
        time.sleep(1.1)  # Before SQLite 3.42, it orders a queue by whole seconds.
tell("ready")
threading.Event().wait()
