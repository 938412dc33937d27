"""llama.cpp's converter, quantizer and tokenizer, in a process of their own. The converter brings its own `gguf`."""

import contextlib
import ctypes
import json
import logging
import os
import subprocess
import sys
import traceback


class Tools:
    """Each function of this module becomes a method, which runs it in that process."""

    def __init__(self, source):
        folders = [source, os.path.join(source, "gguf-py"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, __file__], env=environment | {"TQDM_DISABLE": "1"}, **pipes)

    def __getattr__(self, name):
        def call(*arguments):
            print(json.dumps([name, *arguments], default=str), file=self.process.stdin, flush=True)
            result, error = json.loads(self.process.stdout.readline())
            assert not error, error
            return result

        return call

    def close(self):
        self.process.communicate()


def convert(folder, path, pre_tokenizer, *flags):
    """The converter knows a pre-tokenizer by the ids of a real vocabulary. So it is told the family's."""
    from unittest import mock

    import convert_hf_to_gguf
    from conversion.base import TextModel

    with (
        mock.patch.object(sys, "argv", ["convert", folder, "--outfile", path, *flags]),
        mock.patch.object(TextModel, "get_vocab_base_pre", return_value=pre_tokenizer),
    ):
        convert_hf_to_gguf.main()


def _llama():
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    return llama_cpp


def quantize(source, path, file_type):
    """`file_type` is such as "MOSTLY_Q4_K_M". "ALL_F32" gives the values of a quantized file."""
    llama = _llama()
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_{file_type}")
    settings.allow_requantize = True
    assert llama.llama_model_quantize(source.encode(), path.encode(), ctypes.byref(settings)) == 0


def tokenize(path, texts):
    """Returns the ids of each text, with any start token, and the ids that end an answer."""
    llama = _llama()
    settings = llama.llama_model_default_params()
    settings.vocab_only = True
    model = llama.llama_model_load_from_file(path.encode(), settings)
    vocabulary, room, found = llama.llama_model_get_vocab(model), (llama.llama_token * 4096)(), []
    for text in map(str.encode, texts):
        found.append(room[: llama.llama_tokenize(vocabulary, text, len(text), room, len(room), True, True)])
    ends = [at for at in range(llama.llama_vocab_n_tokens(vocabulary)) if llama.llama_vocab_is_eog(vocabulary, at)]
    llama.llama_model_free(model)
    return found, ends


def apply_template(name, chat):
    """Returns the prompt that one of llama.cpp's own templates makes, which is without the start token."""
    llama = _llama()
    messages = [llama.llama_chat_message(turn["role"].encode(), turn["content"].encode()) for turn in chat]
    array, room = (llama.llama_chat_message * len(chat))(*messages), ctypes.create_string_buffer(4096)
    length = llama.llama_chat_apply_template(name.encode(), array, len(chat), True, room, len(room))
    return room.raw[:length].decode()


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            with contextlib.redirect_stdout(sys.stderr):
                reply = globals()[name](*arguments), None
        except (Exception, SystemExit):
            reply = None, traceback.format_exc()
        print(json.dumps(reply), flush=True)
