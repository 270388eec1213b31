import json
import random
from pathlib import Path

import tokenizers
import transformers


def tokenizer_folder(kind, folder=None):
    """As Llama's, it begins a text with <s>. The unigram model also has the special tokens as pieces of its own."""
    tokens = ["<unk>", "<s>", "</s>", *"ab <>/s"]
    models = tokenizers.models
    model = (
        models.BPE({t: n for n, t in enumerate(tokens)}, [])
        if kind == "bpe"
        else models.Unigram([(t, -1.0) for t in tokens], 0)
    )
    definition = tokenizers.Tokenizer(model)
    definition.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=definition, bos_token="<s>", eos_token="</s>")
    wrapper.save_pretrained(folder or kind)
    return wrapper


_TEXT = "the old mill stood by a river and our two horses drank there in 1999 or 2023 before floods came"
WORDS = _TEXT.split()


def sentences(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=12)) for _ in range(count)]


def write_documents(path, texts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def own_tokenizer(folder, settings, model_type=None):
    """A BPE that marks the starts of words, which is not how the classes of Qwen and GPT-2 split text."""
    definition = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    definition.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    definition.decoder = tokenizers.decoders.Metaspace()
    specials = ["<unk>", "<|endoftext|>", "<|turn|>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=70, special_tokens=specials, show_progress=False)
    definition.train_from_iterator(sentences(50), trainer)
    Path(folder).mkdir(parents=True)
    definition.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"} | settings))
    if model_type:
        Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
    return definition
