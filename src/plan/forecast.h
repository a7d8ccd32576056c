#include "plan/prediction.h"
