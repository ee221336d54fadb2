bevatron_layer(tensor USES base)
