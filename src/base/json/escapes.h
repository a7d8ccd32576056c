#include "base/json/json.h"
