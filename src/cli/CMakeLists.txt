bevatron_layer(cli USES train)
