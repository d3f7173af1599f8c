"""Fine-tune a pretrained model with transformers' Trainer, on padded batches of varying length.

python examples/trainer.py [--lora] [--model distilbert/distilgpt2]
"""

import argparse
import statistics
import tempfile

import transformers as hf

from planner import plan_trainer


def build_trainer(name, folder, lora=False):
    hf.set_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = hf.AutoModelForCausalLM.from_pretrained(name)
    if lora:
        import peft

        settings = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = peft.get_peft_model(model, settings)
    texts = [getattr(statistics, each).__doc__ for each in statistics.__all__[-16:]]
    arguments = hf.TrainingArguments(
        folder, per_device_train_batch_size=4, max_steps=4, logging_steps=1, save_strategy="no"
    )
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    examples = [tokenizer(text, truncation=True, max_length=384) for text in texts]
    return hf.Trainer(model, arguments, collator, examples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--lora", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(options.model, folder, options.lora)
        planner = plan_trainer(trainer, "60%")  # In the place of gradient_checkpointing=True.
        trainer.train()
    print(planner.plan)
