#include "format/gguf_numbers.h"

const uint8_t gguf_value_bytes[VALUE_TYPE_COUNT] = {
    [U8] = 1,   [I8] = 1,     [U16] = 2,    [I16] = 2, [U32] = 4, [I32] = 4, [F32] = 4,
    [BOOL] = 1, [STRING] = 8, [ARRAY] = 12, [U64] = 8, [I64] = 8, [F64] = 8,
};

bool gguf_read_number(struct cursor *cursor, enum value_type type, union gguf_number *number)
{
    number->natural = 0;
    if (!cursor_read(cursor, number, gguf_value_bytes[type]))
        return false;
    if (type == F32) {
        float narrow = number->narrow;
        number->real = narrow;
    } else if (gguf_is_signed(type)) {
        uint64_t sign = (uint64_t)1 << (8 * gguf_value_bytes[type] - 1);
        number->natural = (number->natural ^ sign) - sign;
    }
    return true;
}
