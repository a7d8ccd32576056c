#include "format/gguf_writer.h"
