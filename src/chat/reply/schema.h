#include "chat/tools.h"
