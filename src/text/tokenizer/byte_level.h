/* GPT-2's alphabet, in which every byte is a visible character. Visible Latin-1 stands for itself; the other
 * 68 bytes take the codes from 256 on, in order. */
#pragma once

#include <stdint.h>

enum { BYTE_LEVEL_CODES = 256 + 68 };

static inline int32_t byte_level_code(uint8_t byte)
{
    if (byte <= ' ')
        return 256 + byte;
    if (byte >= 0x7f && byte <= 0xa0)
        return 256 + 33 + (byte - 0x7f);
    return byte == 0xad ? BYTE_LEVEL_CODES - 1 : byte;
}

/* Negative for a character that is not in the alphabet. */
static inline int byte_level_byte(int32_t code)
{
    if (code < 0 || code >= BYTE_LEVEL_CODES)
        return -1;
    if (code < 256)
        return byte_level_code(code) == code ? code : -1;
    if (code < 256 + 33)
        return code - 256;
    return code == BYTE_LEVEL_CODES - 1 ? 0xad : 0x7f + (code - 256 - 33);
}
