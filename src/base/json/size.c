#include "base/json/size.h"

enum { OBJECT_BYTES = 900, ARRAY_BYTES = 400, VALUE_BYTES = 100 };

uint64_t json_tree_bytes(const struct string *json)
{
    uint64_t bytes = 0;
    bool quoted = false;
    for (size_t i = 0; i < json->count; i++) {
        char c = json->items[i];
        quoted ^= c == '"';
        i += c == '\\';
        if (!quoted)
            bytes += c == '{'               ? OBJECT_BYTES
                     : c == '['             ? ARRAY_BYTES
                     : c == ',' || c == ':' ? VALUE_BYTES
                                            : 0;
    }
    return bytes;
}
