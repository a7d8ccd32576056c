#include "base/arith.h"
#include "protocol/response.h"
#include "server/log.h"
#define is text_equals /* for tests/tools/chat_turn.c */
