package hostv1

// ProtocolVersion is the newest version of the Host service that this build speaks. It rises with
// each field, value or call that is added, so that either side can leave out what the other lacks.
const ProtocolVersion = 1
