from pathlib import Path

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    """Lets pipeline stages run on a CPU, where no profiling pass makes the buffers between them."""

    def load_model(self, **keywords):
        super().load_model(**keywords)
        runner = self.model_runner
        if self.parallel_config.pipeline_parallel_size > 1:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                batch_size=runner.max_num_tokens,
                dtype=self.model_config.dtype,
                device=runner.device,
            )


class PublishingWorker(Worker):
    """Just after it has read the model, the link `next` takes the place of the model's own."""

    def load_model(self, **keywords):
        super().load_model(**keywords)
        current = Path(self.model_config.model)
        current.with_name("next").replace(current)
