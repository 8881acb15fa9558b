"""Plugins, and a stage to put after them, written as a user would."""

import time

from stagemesh import Chunk, ModelPlugin, Param


class Probe(ModelPlugin):
    """Logs its hooks, and does what a request's `data` asks for."""

    params = {"say": Param(int, None, "The one token to say.")}  # noqa: RUF012

    def __init__(self, model, args):
        super().__init__(model, args)
        self.requests = {}

    def log(self, event):
        with open(self.args["log"], "a") as file:
            print(event, file=file)

    def dummy_run(self, num_tokens):
        self.log(f"dummy:{num_tokens}")

    def on_add_request(self, slot, request):
        if request.data.get("fail") == "on_add_request":
            raise RuntimeError("asked to fail in on_add_request")
        self.requests[slot] = request
        self.log(f"add:{request.id}")

    def on_remove_request(self, slot):
        self.log(f"remove:{self.requests.pop(slot).id}")

    def each(self, batch, hook):
        for index, slot in enumerate(batch.slots):
            request = self.requests[slot]
            if request.data.get("fail") == hook and batch.last_ids[index] is not None:
                raise RuntimeError(f"asked to fail in {hook}")
            yield index, request

    def prepare_extra_inputs(self, batch):
        for index, request in self.each(batch, "prepare_extra_inputs"):
            if "shift" in request.data:
                batch.embeds[batch.rows[index]] += request.data["shift"].to(batch.embeds)
            positions = batch.positions[index]
            self.log(f"run:{request.id}:{positions.start}:{positions.stop}")
        return {"inputs_embeds": batch.embeds}

    def postprocess(self, hidden, multimodal_outputs, batch):
        hidden = hidden.clone()
        for index, request in self.each(batch, "postprocess"):
            if "pause" in request.data:
                time.sleep(request.data["pause"])
            hidden[batch.rows[index]] *= request.data.get("scale", 1)
            multimodal_outputs[batch.slots[index]] = {
                "last_id": batch.last_ids[index],
                "tag": request.data.get("tag"),
                "batch_size": len(batch.slots),
            }
        return hidden, multimodal_outputs

    def process_logits(self, logits, batch):
        for index, request in self.each(batch, "process_logits"):
            if request.params["say"] is not None:
                logits[index, request.params["say"]] = 1e4
        return logits


class Talker(ModelPlugin):
    """Each step after the prompt adds the next input row to the last token's embedding."""

    def __init__(self, model, args):
        super().__init__(model, args)
        self.rows, self.prompt_end, self.used, self.ended = {}, {}, {}, set()

    def on_add_request(self, slot, request):
        self.rows[slot] = []

    def on_remove_request(self, slot):
        for each in (self.rows, self.prompt_end, self.used):
            each.pop(slot, None)
        self.ended.discard(slot)

    def on_input(self, slot, chunk):
        if chunk.embeds is not None:
            self.prompt_end[slot] = len(chunk.embeds)
        if "row" in chunk.data:
            self.rows[slot].append(chunk.data["row"])
        if chunk.segment_end and not self.args.get("never_ends"):
            self.ended.add(slot)

    def ready(self, slot):
        return slot in self.ended or self.used.get(slot, -1) < len(self.rows[slot])

    def prepare_extra_inputs(self, batch):
        for slot, rows, positions in zip(batch.slots, batch.rows, batch.positions, strict=True):
            for row, position in zip(range(rows.start, rows.stop), positions, strict=True):
                step = position - self.prompt_end[slot]
                if 0 <= step < len(self.rows[slot]):
                    batch.embeds[row] += self.rows[slot][step]
                self.used[slot] = max(self.used.get(slot, -1), step + 1)
        return {"inputs_embeds": batch.embeds}

    def postprocess(self, hidden, multimodal_outputs, batch):
        for slot, last_id in zip(batch.slots, batch.last_ids, strict=True):
            if last_id is not None:
                multimodal_outputs[slot]["frame"] = [last_id, last_id + 1]
        return hidden, multimodal_outputs


class Says(ModelPlugin):
    """Takes input as it comes, and always says one token."""

    def on_input(self, slot, chunk):
        pass

    def process_logits(self, logits, batch):
        logits[:, self.args["token"]] = 1e4
        return logits


class Faulty(ModelPlugin):
    """Fails a request that asks for it, once another one has begun to run."""

    def __init__(self, model, args):
        super().__init__(model, args)
        self.failing, self.has_company = set(), False

    def on_add_request(self, slot, request):
        if request.data.get("fail_beside_others"):
            self.failing.add(slot)
            self.has_company = False

    def prepare_extra_inputs(self, batch):
        self.has_company |= len(batch.slots) > 1
        if self.has_company and self.failing.intersection(batch.slots):
            raise RuntimeError("asked to fail")
        return {}


async def relay(request):
    async for chunk in request.inputs:
        yield Chunk(token_ids=chunk.token_ids, data=chunk.data, segment_end=chunk.segment_end)
