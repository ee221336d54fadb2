bevatron_layer(comm USES tensor)
